import sys

from layerscope.dashboards.navigation import show

show(*sys.argv[1:])
