//! In tests, every shader is also translated for the APIs that the machine does not have.

use naga::Module;
use naga::back::{hlsl, msl};
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};
use rushlight_ir::{Error, Result};

/// Fails unless `source` is valid WGSL that naga can write as HLSL and as MSL, where those
/// could be given it.
pub(crate) fn check(source: &str) -> Result<()> {
    translate(source).map_err(|error| Error::Failed(format!("{error}\nin this shader:\n{source}")))
}

fn translate(source: &str) -> std::result::Result<(), String> {
    let module = naga::front::wgsl::parse_str(source).map_err(|e| e.emit_to_string(source))?;
    let capabilities =
        Capabilities::SUBGROUP | Capabilities::SHADER_FLOAT16 | Capabilities::COOPERATIVE_MATRIX;
    let info = Validator::new(ValidationFlags::all(), capabilities)
        .subgroup_stages(naga::valid::ShaderStages::COMPUTE)
        .subgroup_operations(naga::valid::SubgroupOperationSet::all())
        .validate(&module)
        .map_err(|error| error.emit_to_string(source))?;

    // DX12 has no cooperative matrices, and Metal only those of 8 x 8, from MSL 2.3 on.
    if source.contains("coop_mat16x16") {
        Ok(())
    } else if source.contains("coop_mat8x8") {
        to_msl(&module, &info, (2, 3))
    } else {
        to_hlsl(source, &module, &info).and_then(|()| to_msl(&module, &info, (2, 2)))
    }
}

fn to_hlsl(source: &str, module: &Module, info: &ModuleInfo) -> std::result::Result<(), String> {
    // Subgroups need shader model 6. All else must do with what Windows's own compiler takes.
    let has_subgroups = source.contains("subgroupAdd");
    let shader_model =
        if has_subgroups { hlsl::ShaderModel::V6_0 } else { hlsl::ShaderModel::V5_1 };
    let (options, pipeline) =
        (hlsl::Options { shader_model, ..Default::default() }, Default::default());
    let written =
        hlsl::Writer::new(&mut String::new(), &options, &pipeline).write(module, info, None);
    let names = written.map_err(|error| format!("HLSL: {error}"))?.entry_point_names;
    names.into_iter().try_for_each(|name| name.map(drop).map_err(|error| format!("HLSL: {error}")))
}

fn to_msl(
    module: &Module,
    info: &ModuleInfo,
    lang_version: (u8, u8),
) -> std::result::Result<(), String> {
    let options = msl::Options { lang_version, ..Default::default() };
    let written = msl::write_string(module, info, &options, &Default::default());
    let names = written.map_err(|error| format!("MSL: {error}"))?.1.entry_point_names;
    names.into_iter().try_for_each(|name| name.map(drop).map_err(|error| format!("MSL: {error}")))
}
