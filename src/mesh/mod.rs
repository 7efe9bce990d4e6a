//! Meshes of ranks.
