"""python -m benchmarks.unseen"""

import tyro

from benchmarks.unseen.comparison import main

tyro.cli(main)
