/* `java Guest.java LIBRARY`: runs the library's program, and then depends on the JVM's own handler of
 * SIGSEGV, by which it finds the end of a stack. */
public class Guest {
    static native int run();

    static int recurse(int depth) {
        return recurse(depth + 1) + 1;
    }

    public static void main(String[] arguments) {
        System.load(arguments[0]);
        int status = run();
        try {
            recurse(0);
        } catch (StackOverflowError expected) {
            System.gc();
            System.exit(status);
        }
    }
}
