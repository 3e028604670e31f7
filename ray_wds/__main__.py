"""`python -m ray_wds` is `ray-wds`, for `torchrun -m ray_wds train`."""

import sys

from ray_wds.cli.main import main

sys.exit(main())
