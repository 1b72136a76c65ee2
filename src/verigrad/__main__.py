from verigrad.cli.main import main

main()
