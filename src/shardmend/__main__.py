from shardmend.cli.main import main

main()
