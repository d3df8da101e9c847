"""`python -m fx_fusion doctor`."""

import argparse
import sys

from fx_fusion._doctor import doctor

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m fx_fusion")
    parser.add_argument("command", choices=["doctor"], help="check that the kernels run here")
    parser.parse_args()
    sys.exit(0 if doctor() else 1)
