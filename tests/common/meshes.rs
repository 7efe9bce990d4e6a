//! What each rank of three meshes sees in PyTorch.

use std::collections::BTreeMap;

use serde::Deserialize;

#[derive(Deserialize)]
pub struct Case {
    pub shape: Vec<usize>,
    pub names: Vec<String>,
    pub ranks: Vec<View>,
}
#[derive(Deserialize)]
pub struct View {
    pub coordinate: Vec<usize>,
    pub groups: BTreeMap<String, Vec<usize>>,
    pub slices: BTreeMap<String, Vec<Vec<usize>>>,
    pub flattened: BTreeMap<String, Vec<usize>>,
}

pub fn recorded() -> [Case; 3] {
    #[derive(Deserialize)]
    struct File {
        cases: [Case; 3],
    }
    serde_json::from_str::<File>(include_str!("../reference/mesh.json")).unwrap().cases
}
