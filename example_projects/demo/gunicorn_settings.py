preload_app = True
threads = 16
control_socket_disable = True  # two shops would compete for one path in the home directory
