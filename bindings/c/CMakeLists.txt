target_sources(millpond PRIVATE c_api.cc c_clients.cc c_diagnostics.cc c_libraries.cc c_sharing.cc
               c_convolutions.cc c_suspend.cc)
