"""The queries as dynamo traces them."""
