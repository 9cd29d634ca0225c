"""Trees through recurrent layers. A request keeps one state a layer, however many rows it has."""
