"""The test kit's throwaway databases."""
