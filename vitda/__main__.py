"""Lets ``python -m vitda`` run the command line."""

from .cli import main

raise SystemExit(main())
