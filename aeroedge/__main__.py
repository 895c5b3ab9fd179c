from aeroedge.cli.main import main

main()
