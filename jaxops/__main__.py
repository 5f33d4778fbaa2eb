from jaxops._src.cli import main

main()
