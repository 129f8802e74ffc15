from daqmill.cli import main

main()
