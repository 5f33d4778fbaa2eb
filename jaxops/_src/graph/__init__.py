"""Message passing and attention, on matrices."""
