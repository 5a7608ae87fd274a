from perstep.cli import main

main()
