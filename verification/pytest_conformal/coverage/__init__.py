"""Coverage analysis of scan results, shared by the checks, the plots and the `drift` command."""
