"""`python -m diffmagic` runs a small notebook in the terminal, to show that the install works."""

from diffmagic.magics.demo import main

main()
