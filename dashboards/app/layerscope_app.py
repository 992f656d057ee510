import sys

from layerscope.dashboards.navigation import show

show(workspace=sys.argv[1], first_model=sys.argv[2])
