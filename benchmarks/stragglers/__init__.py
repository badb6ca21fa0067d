"""The straggler judge beside the plain NVRx rule, on seeded synthetic traces."""
