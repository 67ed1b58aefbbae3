"""The environment of a process, and of its children, in which Windows is simulated."""

import os
from pathlib import Path

ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), str(Path(__file__).parents[3])]),
    "PYTHONWARNDEFAULTENCODING": "1",
}
