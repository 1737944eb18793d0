from potstill.cli.main import main

main()
