from layerscope.cli.main import main

main()
