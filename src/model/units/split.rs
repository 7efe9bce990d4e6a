//! Parameters whose parts lie on several ranks, as in tensor parallelism.

use super::Units;
use crate::comm::Group;
use crate::error::{Result, ensure, error};
use crate::mesh::Placement;
use crate::model::{Param, ParamId};

impl Units {
    /// Says how the members of `group` hold a parameter, which was declared with its whole shape. Each is
    /// then lent its own [part](Param::part) of the weights and of the gradient. Parameters that stay whole must
    /// have the same gradients on all members; each step compares their counts of backwards and of samples.
    ///
    /// Initial values, the gradient norm, `read`, `write`, checkpoints and exports are those of the whole
    /// tensor, on any mesh. A strategy works on the mesh's other dimensions, and the members of `group`
    /// step, save and load together. A model has one such group.
    ///
    /// ```
    /// use devicemesh::mesh::{Layout, Placement};
    /// use devicemesh::model::{Init, Units};
    /// use devicemesh::{DeviceMesh, World};
    ///
    /// let shapes = World::on_threads(2, |world| {
    ///     let mesh = DeviceMesh::from_layout(&world, "cpu", Layout::new([2])?.named(["tp"])?)?;
    ///     let mut units = Units::new();
    ///     let unit = units.add_unit("up");
    ///     let weight = units.add_param(unit, "up.weight", [5, 4], Init::Normal { std: 0.02 });
    ///     units.place(weight, Placement::split(0), mesh.group("tp")?);
    ///     units.param(weight).map(|param| param.shape().to_vec())
    /// })?;
    /// assert_eq!(shapes, [Ok(vec![3, 4]), Ok(vec![2, 4])]);
    /// # Ok::<(), devicemesh::Error>(())
    /// ```
    pub fn place(&mut self, param: ParamId, placement: Placement, group: &Group) {
        self.change_split(param, group, |param| {
            let part = placement.part(param.global_shape(), group.rank(), group.size());
            param.part =
                part.map_err(|cause| error!(Invalid, "cannot place {:?}: {cause}", param.name))?;
            param.placement = placement;
            param.is_split = group.size() > 1 && placement != Placement::Whole;
            Ok(())
        });
    }

    /// Says that a parameter is one part of a tensor, whose other parts the other members of `group` have.
    /// The gradient norm is then that of the whole model, and the parts start with different values.
    ///
    /// It does not say where the part lies, so checkpoints refuse such a model, and `read` and `write` reach
    /// this rank's part alone. Prefer [`place`](Self::place).
    pub fn split(&mut self, param: ParamId, group: &Group) {
        self.change_split(param, group, |param| {
            param.is_split = group.size() > 1;
            Ok(())
        });
    }

    /// Says that the members of `group` compute different terms of the loss, so that the gradients of the
    /// parameters that stay whole must be summed over them.
    pub(crate) fn sum_whole_gradients_over(&mut self, group: &Group) {
        let first = self.tensor_group.get_or_insert_with(|| group.clone());
        if first != group {
            let mistake = error!(Invalid, "the model is split over both {first:?} and {group:?}");
            self.note_mistake(mistake);
        }
        self.has_partial_gradients = true;
    }

    /// Says that only the first member of `group` adds this bias to its term of a sum.
    pub(crate) fn leave_to_first_member(&mut self, bias: ParamId, group: &Group) {
        self.change_split(bias, group, |bias| {
            bias.is_left_out = group.rank() > 0;
            Ok(())
        });
    }

    /// The ranks of the tensor-parallel layers, if the model has any.
    pub(crate) fn layer_group(&self) -> Option<&Group> {
        self.tensor_group.as_ref().filter(|_| self.has_partial_gradients)
    }

    fn change_split(
        &mut self,
        param: ParamId,
        group: &Group,
        change: impl FnOnce(&mut Param) -> Result<()>,
    ) {
        let changed = self.param_index(param).and_then(|index| {
            let (param, first) =
                (&mut self.params[index], self.tensor_group.get_or_insert(group.clone()));
            ensure!(
                first == group,
                "{:?} is split over {group:?}, but others are over {first:?}",
                param.name
            );
            change(param)
        });
        if let Err(mistake) = changed {
            self.note_mistake(mistake);
        }
    }

    /// The first parameter that is split with no word on where its parts lie.
    pub(in crate::model) fn split_without_placement(&self) -> Option<&Param> {
        self.params.iter().find(|param| param.is_split && !param.is_placed())
    }

    /// Fails unless the whole tensor of each parameter is known. `what` completes "... cannot take".
    pub(crate) fn expect_whole_tensors(&self, what: &str) -> Result<()> {
        let split = self.split_without_placement().zip(self.tensor_group.as_ref());
        split.map_or(Ok(()), |(Param { name, .. }, group)| {
            Err(error!(
                Invalid,
                "{what} cannot take {name:?}, which tensor parallelism splits over {group:?} along no \
                 known axis; declare its whole shape, and call `Units::place` in place of `split`"
            ))
        })
    }
}
