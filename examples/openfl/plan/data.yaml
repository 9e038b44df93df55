# collaborator,data_path: here, the seed of its readings
north,1
east,2
south,3
west,4
