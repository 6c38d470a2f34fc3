import sys

from promea.cli import main

sys.exit(main())
