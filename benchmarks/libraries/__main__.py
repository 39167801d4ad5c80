from benchmarks.libraries.comparison import main

raise SystemExit(main())
