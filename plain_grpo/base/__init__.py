"""What every layer needs: errors, files, the processes of a job, and signals."""
