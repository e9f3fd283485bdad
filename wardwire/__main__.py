from wardwire.cli.main import main

main()
