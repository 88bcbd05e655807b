# Stands in for the project when scripts/wheel packs a tree that is already built.
cmake_minimum_required(VERSION 3.25)
project(attnc_prebuilt LANGUAGES NONE)
install(SCRIPT ${ATTNC_BUILD_DIR}/cmake_install.cmake ALL_COMPONENTS)
