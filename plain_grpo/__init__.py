"""All that a first reading can skip. The algorithm is in the files beside this folder, starting with train.py.

Each folder is a layer, and imports point only leftward:

    base < kernels, text < grpo.py, model.py, rewards.py < task.py < the files here < engine
         < tasks, toy_copy_task.py < rollout.py < run < train.py < bench, the other commands
"""

import sys
from pathlib import Path

# Modules that have moved keep their old names through compat/. A wheel installs those files at the top level.
_compat = Path(__file__).parent.parent / "compat"
if (_compat / "run_folder.py").exists() and str(_compat) not in sys.path:
    sys.path.append(str(_compat))
