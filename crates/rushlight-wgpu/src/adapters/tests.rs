//! Listing and choice on made-up machines of each platform.

use wgpu::Backend::{self as Api, BrowserWebGpu, Dx12, Gl, Metal, Vulkan};
use wgpu::DeviceType::{Cpu, DiscreteGpu, IntegratedGpu, Other, VirtualGpu};
use wgpu::{AdapterInfo, DeviceType};

use super::catalog::Catalog;
use super::describe_shared;
use super::platform::Platform;

const RTX: &str = "NVIDIA GeForce RTX 4070";
const RTX_IDS: (u32, u32) = (0x10de, 0x2786);
const UHD: &str = "Intel(R) UHD Graphics 770";
const UHD_IDS: (u32, u32) = (0x8086, 0x4680);
const LLVMPIPE: &str = "llvmpipe (LLVM 15.0.6, 256 bits)";

fn adapter(api: Api, kind: DeviceType, name: &str, (vendor, device): (u32, u32)) -> AdapterInfo {
    AdapterInfo { name: name.into(), vendor, device, ..AdapterInfo::new(kind, api) }
}

fn rtx_in_slot(api: Api, slot: &str) -> AdapterInfo {
    AdapterInfo { device_pci_bus_id: slot.into(), ..adapter(api, DiscreteGpu, RTX, RTX_IDS) }
}

fn rows(catalog: &Catalog) -> Vec<String> {
    let rows = catalog.list().unwrap().into_iter().map(|info| {
        let vendor = info.vendor.as_deref().unwrap_or("-");
        format!("{} {} {vendor} [{}]", info.id, info.kind, info.other_ids.join(" "))
    });
    rows.collect()
}

fn chosen(catalog: &Catalog, api: Option<Api>, number: usize) -> (String, usize) {
    let view = catalog.choose(api, number).unwrap();
    (view.info().id, view.position)
}

fn refusal(catalog: &Catalog, api: Option<Api>, number: usize) -> String {
    catalog.choose(api, number).err().expect("the choice is refused").to_string()
}

fn automatic(catalog: &Catalog) -> Vec<String> {
    catalog.automatic().0.iter().map(|view| view.info().id).collect()
}

#[test]
fn windows_prefers_vulkan_then_dx12_and_the_discrete_card() {
    let adapters = [
        adapter(Vulkan, IntegratedGpu, UHD, UHD_IDS),
        adapter(Vulkan, DiscreteGpu, RTX, RTX_IDS),
        adapter(Dx12, Cpu, "Microsoft Basic Render Driver", (0x1414, 0x8c)),
        adapter(Dx12, IntegratedGpu, UHD, UHD_IDS),
        adapter(Dx12, DiscreteGpu, RTX, RTX_IDS),
        adapter(Gl, Other, "NVIDIA GeForce RTX 4070/PCIe/SSE2", (0x10de, 0)),
    ];
    let catalog = Catalog::new(Platform::Windows, &adapters);
    let expected = [
        "vulkan:0 discrete NVIDIA [dx12:0 gl:0]",
        "vulkan:1 integrated Intel [dx12:1]",
        "dx12:2 software Microsoft []",
    ];
    assert_eq!(rows(&catalog), expected);
    assert_eq!(chosen(&catalog, None, 0), ("vulkan:0".into(), 1));
    assert_eq!(chosen(&catalog, Some(Dx12), 1), ("dx12:1".into(), 3));
    assert_eq!(chosen(&catalog, Some(Gl), 0), ("gl:0".into(), 5));
    assert_eq!(automatic(&catalog), ["vulkan:0", "dx12:0", "vulkan:1", "dx12:1"]);
    let refused = refusal(&catalog, Some(Metal), 0);
    assert_eq!(refused, "Metal is not available on Windows; use vulkan or dx12 or gl");
}

#[test]
fn a_card_that_vulkan_lacks_comes_before_its_software_adapter() {
    let adapters =
        [adapter(Vulkan, Cpu, LLVMPIPE, (0, 0)), adapter(Dx12, DiscreteGpu, RTX, RTX_IDS)];
    let catalog = Catalog::new(Platform::Windows, &adapters);
    assert_eq!(chosen(&catalog, None, 0).0, "dx12:0");
    assert_eq!(automatic(&catalog), ["dx12:0"]);
}

#[test]
fn apple_uses_metal() {
    let adapters = [
        adapter(Metal, IntegratedGpu, "Intel(R) UHD Graphics 630", (0, 0)),
        adapter(Metal, DiscreteGpu, "AMD Radeon Pro 5500M", (0, 0)),
    ];
    let catalog = Catalog::new(Platform::Apple, &adapters);
    assert_eq!(rows(&catalog), ["metal:0 discrete AMD []", "metal:1 integrated Intel []"]);
    assert_eq!(automatic(&catalog), ["metal:0", "metal:1"]);
    assert!(refusal(&catalog, Some(Dx12), 0).ends_with("on Apple's systems; use metal"));
}

#[test]
fn linux_uses_vulkan_and_matches_gl_by_name() {
    let vulkan = [
        adapter(Vulkan, Cpu, LLVMPIPE, (0x10005, 0)),
        adapter(Vulkan, IntegratedGpu, "Intel(R) Graphics (ADL GT2)", UHD_IDS),
        adapter(Vulkan, DiscreteGpu, "AMD Radeon RX 6800 (RADV NAVI21)", (0x1002, 0x73bf)),
    ];
    let names =
        ["AMD Radeon RX 6800 (navi21, DRM 3.49)", "Mesa Intel(R) Graphics (ADL GT2)", LLVMPIPE];
    for (card, name) in names.into_iter().enumerate() {
        let adapters = [&vulkan[..], &[adapter(Gl, Other, name, (0, 0))]].concat();
        let catalog = Catalog::new(Platform::Linux, &adapters);
        let mut expected =
            ["vulkan:0 discrete AMD []", "vulkan:1 integrated Intel []", "vulkan:2 software - []"]
                .map(String::from);
        expected[card] = expected[card].replace("[]", "[gl:0]");
        assert_eq!(rows(&catalog), expected);
        assert_eq!(automatic(&catalog), ["vulkan:0", "vulkan:1"]);
    }
}

#[test]
fn a_card_that_only_gl_shows_is_listed_last_and_never_taken_unasked() {
    let old = adapter(Gl, IntegratedGpu, "Mesa Intel(R) HD Graphics 4000 (IVB GT2)", (0x8086, 0));
    let catalog =
        Catalog::new(Platform::Linux, &[old.clone(), adapter(Vulkan, Cpu, LLVMPIPE, (0, 0))]);
    assert_eq!(rows(&catalog), ["vulkan:0 software - []", "gl:0 integrated Intel []"]);
    assert!(automatic(&catalog).is_empty());

    let catalog = Catalog::new(Platform::Linux, &[old]);
    assert_eq!(chosen(&catalog, None, 0).0, "gl:0");
    assert!(refusal(&catalog, Some(Vulkan), 0).starts_with("no Vulkan adapter was found"));
}

#[test]
fn a_browser_takes_its_nameless_adapter_unless_it_is_software() {
    let catalog = Catalog::new(Platform::Browser, &[adapter(BrowserWebGpu, Other, "", (0, 0))]);
    assert_eq!(rows(&catalog), ["webgpu:0 unknown - []"]);
    assert_eq!(automatic(&catalog), ["webgpu:0"]);
    assert_eq!(
        refusal(&catalog, Some(Vulkan), 0),
        "Vulkan is not available in a browser; use webgpu"
    );

    let catalog = Catalog::new(Platform::Browser, &[adapter(BrowserWebGpu, Cpu, "", (0, 0))]);
    assert!(automatic(&catalog).is_empty());
    assert_eq!(chosen(&catalog, None, 0).0, "webgpu:0");
}

#[test]
fn two_cards_of_one_name_stay_two() {
    for slots in [["", ""], ["0000:01:00.0", "0000:01:00.0"], ["0000:01:00.0", "0000:02:00.0"]] {
        let adapters = [Dx12, Vulkan].map(|api| slots.map(|slot| rtx_in_slot(api, slot))).concat();
        let expected = ["vulkan:0 discrete NVIDIA [dx12:0]", "vulkan:1 discrete NVIDIA [dx12:1]"];
        assert_eq!(rows(&Catalog::new(Platform::Windows, &adapters)), expected);
    }
}

#[test]
fn twin_cards_are_paired_by_their_slots() {
    let slots = [(Dx12, "a"), (Dx12, "b"), (Vulkan, "b"), (Vulkan, "a")];
    let catalog = Catalog::new(Platform::Windows, &slots.map(|(api, slot)| rtx_in_slot(api, slot)));
    let expected = ["vulkan:0 discrete NVIDIA [dx12:1]", "vulkan:1 discrete NVIDIA [dx12:0]"];
    assert_eq!(rows(&catalog), expected);
    assert_eq!(chosen(&catalog, Some(Vulkan), 0), ("vulkan:0".into(), 2));
}

#[test]
fn one_card_with_two_drivers_is_one_device() {
    let with_driver =
        |driver: &str| AdapterInfo { driver: driver.into(), ..rtx_in_slot(Vulkan, "a") };
    let catalog = Catalog::new(Platform::Linux, &["NVIDIA", "NVK"].map(with_driver));
    assert_eq!(rows(&catalog), ["vulkan:0 discrete NVIDIA [vulkan:1]"]);
}

#[test]
fn an_automatic_choice_says_why_it_leaves_out_a_virtual_gpu() {
    let adapters =
        [adapter(Vulkan, Cpu, LLVMPIPE, (0, 0)), adapter(Vulkan, VirtualGpu, "Virtio-GPU", (0, 0))];
    let catalog = Catalog::new(Platform::Linux, &adapters);
    let (views, reasons) = catalog.automatic();
    assert!(views.is_empty());
    let expected = "vulkan:0 (Virtio-GPU) is neither discrete nor integrated; name it to use it";
    assert_eq!(reasons, [expected]);
}

#[test]
fn a_missing_adapter_is_an_error_that_says_what_there_is() {
    for (platform, start) in [
        (Platform::Windows, "no Vulkan or DX12 or OpenGL adapter"),
        (Platform::Apple, "no Metal adapter"),
        (Platform::Linux, "no Vulkan or OpenGL adapter"),
        (Platform::Browser, "no WebGPU adapter"),
    ] {
        let catalog = Catalog::new(platform, &[]);
        assert!(refusal(&catalog, None, 0).starts_with(start));
        assert!(catalog.list().unwrap_err().to_string().starts_with(start));
    }
    let catalog = Catalog::new(Platform::Linux, &[rtx_in_slot(Vulkan, "")]);
    assert_eq!(refusal(&catalog, None, 3), format!("there is no wgpu:3; use wgpu:0 ({RTX})"));
}

#[test]
fn the_vendor_comes_from_the_pci_id_or_else_from_whole_words() {
    for (id, name, expected) in [
        (0x10de, "Microsoft Direct3D12 (T4)", Some("NVIDIA")),
        (0x1002, "Intel", Some("AMD")),
        (0x8086, "", Some("Intel")),
        (0x106b, "", Some("Apple")),
        (0x5143, "", Some("Qualcomm")),
        (0x13b5, "", Some("Arm")),
        (0x1414, "", Some("Microsoft")),
        (0, "GeForce GTX 1060/PCIe/SSE2", Some("NVIDIA")),
        (0, "ATI Mobility", Some("AMD")),
        (0, "Mesa Intel(R) Xe", Some("Intel")),
        (0x10005, "Apple M2 (G14G B0)", Some("Apple")),
        (0, "Adreno (TM) 740", Some("Qualcomm")),
        (0, "Mali-G78", Some("Arm")),
        (0, "Imagination Corporation PowerVR", None),
        (0, "Pineapple Swarm Intelligence, normalized", None),
    ] {
        let info = describe_shared(&adapter(Vulkan, Other, name, (id, 0)));
        assert_eq!(info.vendor.as_deref(), expected, "{name}");
    }
}

#[test]
fn a_software_renderer_is_known_by_its_name_too() {
    let name = "ANGLE (Google, Vulkan 1.3.0 (SwiftShader Device (Subzero)))";
    let info = describe_shared(&adapter(Gl, Other, name, (0, 0)));
    assert_eq!((info.id.as_str(), info.kind, info.memory_bytes), ("gl:shared", "software", None));
}
