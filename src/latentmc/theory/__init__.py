"""The quantities of Douc, Cappé, Moulines and Robert, and the draw counts that they imply."""
