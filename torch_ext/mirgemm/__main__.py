"""``python -m mirgemm``."""

from mirgemm._cli import main

if __name__ == "__main__":
    main()
