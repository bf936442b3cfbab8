//! Names of generated code that come only after its samples, from a perf map written at exit.
//!
//! Until then such code is unnamed, and each of its frames has its address in a [`crate::Site`].

#[derive(Clone, Debug)]
pub struct LateNames {
    /// The path of the module that the unnamed frames are in.
    pub module: String,
    /// In order of address, without overlap. Empty if the map was never written.
    pub functions: Vec<LateFunction>,
}

#[derive(Clone, Debug)]
pub struct LateFunction {
    pub start: u64,
    pub end: u64,
    pub name: String,
}

impl LateNames {
    pub fn find(&self, address: u64) -> Option<&str> {
        let before = self.functions.partition_point(|function| function.start <= address);
        let function = self.functions[..before].last()?;
        (address < function.end).then_some(&function.name)
    }
}
