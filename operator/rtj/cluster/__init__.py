"""Pure views of the objects that rtj reads: jobs, pods and nodes, and the tables that classify their signals."""
