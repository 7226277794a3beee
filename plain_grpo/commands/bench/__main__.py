from plain_grpo.commands.bench import main

if __name__ == "__main__":
    main()
