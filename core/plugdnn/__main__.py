from plugdnn.cli import main

main()
