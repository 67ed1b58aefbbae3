from constrained_gen.cli.main import main

raise SystemExit(main())
