from memwatch.cli.main import main

main()
