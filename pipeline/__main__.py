"""`python -m pipeline` is `hedgerules`."""

from pipeline.cli import main

raise SystemExit(main())
