"""`mpicoll bench`: timing the public calls beside their peers. Importing this loads none of it."""
