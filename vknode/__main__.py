from vknode.cli.main import main

main()
