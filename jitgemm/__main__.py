import sys

from jitgemm.cli import main

sys.exit(main())
