"""What people read: tables for the terminal, the HTML report, the model card, and the formats of a gate."""
