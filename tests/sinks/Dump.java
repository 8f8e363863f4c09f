import java.io.*;
import java.nio.file.*;
import java.util.*;
import loci.formats.*;
import loci.formats.meta.IMetadata;

/** For each path on standard input: a line of JSON on what Bio-Formats reads, and all its pixels in PATH.raw. */
public class Dump {
    public static void main(String[] arguments) throws Exception {
        loci.common.DebugTools.setRootLevel("OFF");
        BufferedReader lines = new BufferedReader(new InputStreamReader(System.in, "UTF-8"));
        for (String path; (path = lines.readLine()) != null; ) {
            System.out.println(dump(path));
        }
    }

    static String dump(String path) throws Exception {
        IMetadata metadata = MetadataTools.createOMEXMLMetadata();
        List<String> images = new ArrayList<>();
        try (ImageReader reader = new ImageReader(); OutputStream raw = Files.newOutputStream(Paths.get(path + ".raw"))) {
            reader.setMetadataStore(metadata);
            reader.setFlattenedResolutions(false);
            reader.setId(path);
            for (int series = 0; series < reader.getSeriesCount(); series++) {
                reader.setSeries(series);
                List<String> levels = new ArrayList<>();
                for (int level = 0; level < reader.getResolutionCount(); level++) {
                    reader.setResolution(level);
                    int times = reader.getSizeT(), channels = reader.getEffectiveSizeC(), slices = reader.getSizeZ();
                    for (int t = 0; t < times; t++)
                        for (int c = 0; c < channels; c++)
                            for (int z = 0; z < slices; z++) raw.write(reader.openBytes(reader.getIndex(z, c, t)));
                    int[] shape = {times, channels, slices, reader.getRGBChannelCount(), reader.getSizeY(), reader.getSizeX()};
                    levels.add(Arrays.toString(shape));
                }
                String type = FormatTools.getPixelTypeString(reader.getPixelType());
                images.add(String.format("{\"type\": \"%s\", \"interleaved\": %b, \"levels\": %s}", type, reader.isInterleaved(), levels));
            }
            Files.write(Paths.get(path + ".xml"), ((ome.xml.meta.OMEXMLMetadata) metadata).dumpXML().getBytes("UTF-8"));
            return String.format("{\"format\": \"%s\", \"images\": %s}", reader.getFormat(), images);
        }
    }
}
