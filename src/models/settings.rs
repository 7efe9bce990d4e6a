//! The fields of a `config.json`, with errors that name them.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::{Result, ensure, error};

pub(crate) type Object = Map<String, Value>;

/// The fields of one JSON object. A field that is null counts as absent, unless a method says otherwise.
#[derive(Clone, Copy)]
pub(crate) struct Settings<'a>(pub &'a Object);

impl Settings<'_> {
    pub fn get<T: DeserializeOwned>(self, name: &str) -> Result<Option<T>> {
        let value = self.0.get(name).unwrap_or(&Value::Null);
        serde_json::from_value(value.clone())
            .map_err(|cause| error!(Invalid, "{name} has an {cause}"))
    }

    /// A field for which null means "none", and only its absence means the default.
    pub fn nullable<T: DeserializeOwned>(
        self,
        name: &str,
        default: Option<T>,
    ) -> Result<Option<T>> {
        if self.0.contains_key(name) { self.get(name) } else { Ok(default) }
    }

    pub fn flag(self, name: &str, default: bool) -> Result<bool> {
        Ok(self.get(name)?.unwrap_or(default))
    }

    /// Refuses any other value than the one that is implemented.
    pub fn only(self, name: &str, implemented: impl Into<Value>) -> Result<()> {
        let implemented = implemented.into();
        let is_same = |found: &Value| {
            *found == implemented || found.is_number() && found.as_f64() == implemented.as_f64()
        };
        match self.get(name)?.filter(|found| !is_same(found)) {
            Some(found) => {
                Err(error!(Invalid, "{name} {found} is not implemented; {implemented} is"))
            }
            None => Ok(()),
        }
    }

    pub fn count(self, name: &str, default: usize, most: usize) -> Result<usize> {
        let count = self.get(name)?.unwrap_or(default);
        ensure!((1..=most).contains(&count), "{name} must be from 1 to {most}, not {count}");
        Ok(count)
    }

    pub fn positive(self, name: &str, default: Option<f32>) -> Result<f32> {
        let value = self.get(name)?.or(default).filter(|&value| value > 0.0 && value.is_finite());
        value.ok_or_else(|| error!(Invalid, "{name} must be a positive number"))
    }

    /// A list with an entry for each layer.
    pub fn for_each_layer<T: DeserializeOwned>(
        self,
        name: &str,
        layers: usize,
    ) -> Result<Option<Vec<T>>> {
        let list = self.get::<Vec<T>>(name)?;
        let found = list.as_ref().map_or(layers, Vec::len);
        ensure!(found >= layers, "{name} has {found} entries for {layers} layers");
        Ok(list)
    }
}
