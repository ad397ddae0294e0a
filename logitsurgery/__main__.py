from logitsurgery.cli import main

main()
