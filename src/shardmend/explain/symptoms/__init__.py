"""The symptoms of a failing run and their causes. `explain` searches them, and the manual is generated from them."""
