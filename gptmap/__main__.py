from gptmap.cli import main

main()
