"""How weights are packed. A panel is sixteen columns, and a layout is the same on every target."""
