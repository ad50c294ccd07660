from latentmc.commands import main

main()
