collaborators: [north, east, south, west]
